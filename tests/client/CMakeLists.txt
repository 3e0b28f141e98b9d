# The C++ client's own promises, with two embedded ranks as threads of one process.
ringmend_test(client_test SOURCES client_test.cc LINK ringmend_embedded ringmend_worker)
