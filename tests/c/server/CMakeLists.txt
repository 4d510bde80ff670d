keel_add_test(test_http_request LIBRARIES keel_server)

keel_add_test(test_server_health LIBRARIES keel_server LABELS threads)
target_link_options(test_server_health PRIVATE -Wl,--wrap=kl_backend_create)
