import pytest

from tests.helpers import python

CALL = "import arrowpack as ap; print(len(ap.plan([3, 3, 1], 4, 'sequential')))"
NO_ROOM = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10)); "


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_damaged_cache_is_made_again(tmp_path, suffix):
    env = {"NUMBA_CACHE_DIR": str(tmp_path)}
    assert python("-c", CALL, env=env).stdout == "2\n"
    [path] = tmp_path.rglob(f"*.{suffix}")
    path.write_bytes(path.read_bytes()[:40])
    assert python("-c", CALL, env=env).stdout == "2\n"
    assert path.stat().st_size > 40


@pytest.mark.slow
@pytest.mark.skipif("sys.platform == 'win32'", reason="limits the size of files")
def test_a_cache_that_cannot_be_written_is_skipped(tmp_path):
    assert (
        python("-B", "-c", NO_ROOM + CALL, env={"NUMBA_CACHE_DIR": str(tmp_path)}).stdout == "2\n"
    )
    assert not list(tmp_path.rglob("*.nbc"))


@pytest.mark.slow
def test_stored_kernels_run_without_the_rest_of_the_compiler(tmp_path):
    env = {"NUMBA_CACHE_DIR": str(tmp_path)}
    code = CALL + "; import sys; print('numba.np.linalg' in sys.modules)"
    assert python("-c", code, env=env).stdout == "2\nTrue\n"
    assert python("-c", code, env=env).stdout == "2\nFalse\n"
