ringmend_test(bench_test SOURCES sweep_test.cc LINK ringmend_bench_sweep)
