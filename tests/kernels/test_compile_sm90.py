from tests.kernels.compilation import check_compilation


def test_every_kernel_compiles_for_sm90():
    check_compilation(90)
