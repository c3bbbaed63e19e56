from tests.kernels.compilation import check_compilation


def test_every_kernel_compiles_for_sm80():
    check_compilation(80)
