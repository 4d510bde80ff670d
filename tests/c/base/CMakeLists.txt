keel_add_test(test_thread_pool LABELS threads)
keel_add_test(test_system)
keel_add_test(test_json)
