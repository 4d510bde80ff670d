target_sources(keel_objects PRIVATE constraint.c context.c edit_list.c embedding.c engine.c
  event_queue.c logits_hash.c mask_workers.c page_pool.c prefix_cache.c request.c request_options.c
  scheduler.c scheduler_audit.c self_test.c start_up.c state_pool.c step_loop.c)
