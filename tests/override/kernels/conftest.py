from dotwise.hardware import toolchain

collect_ignore_glob = ["test_*.py"] if toolchain.triton_shortfall() else []
