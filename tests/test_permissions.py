"""What a save may replace, and who may write the cache of compiled kernels."""

import os
import socket
import stat

import pytest

import fastbp as fb
from fastbp.runtime import cache
from tests.helpers import needs_posix, run_python

NOBODY = 65534
needs_root = pytest.mark.skipif(cache.USER != 0, reason="only root can give a file away")


@pytest.fixture(params=["network", "trainer"])
def save(request):
    net = fb.Network([fb.Dense(2)], 3)
    return net.save if request.param == "network" else fb.Trainer(net, fb.MSE(), fb.SGD()).save


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model"


def test_a_read_only_file_is_not_replaced(save, path):
    path.write_text("old")
    path.chmod(0o444)
    with pytest.raises(PermissionError, match="read-only"):
        save(path)
    assert path.read_text() == "old"
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("mode", [0o444, pytest.param(0o644, marks=needs_root)], ids=oct)
@needs_posix
def test_an_ordinary_user_replaces_no_file_that_they_may_not_write(path, mode):
    path.write_text("old")
    path.chmod(mode)
    path.parent.chmod(0o777)
    script = f"""
        import os, fastbp as fb
        net = fb.Network([fb.Dense(2)], 3)
        if os.geteuid() == 0:
            os.chroot({str(path.parent)!r})  # the folders above are closed to other users
            os.chdir("/")
            os.setgid({NOBODY})
            os.setuid({NOBODY})
        else:
            os.chdir({str(path.parent)!r})
        net.save("another")
        try:
            net.save("model")
        except PermissionError as error:
            print(error)
    """
    assert "read-only" in run_python(script).stdout
    assert path.read_text() == "old"


def make_socket(path):
    with socket.socket(socket.AF_UNIX) as end:
        end.bind(str(path))


def make_device(path):
    try:
        os.mknod(path, stat.S_IFCHR | 0o666, os.stat(os.devnull).st_rdev)
    except PermissionError:
        pytest.skip("this user may not make device nodes")


@pytest.mark.parametrize("make", [lambda path: os.mkfifo(path), make_socket, make_device, os.mkdir])
@needs_posix
def test_only_a_regular_file_is_replaced(save, tmp_path, monkeypatch, make):
    monkeypatch.chdir(tmp_path)  # a socket's path must be short
    make("node")
    os.symlink("node", "link")
    before = os.stat("node")
    for name in ("node", "link"):
        with pytest.raises(OSError, match="cannot save over"):
            save(name)
    assert os.stat("node") == before
    assert sorted(os.listdir()) == ["link", "node"]


@needs_root
@needs_posix
def test_a_replaced_file_keeps_its_owner(save, path):
    path.touch(0o640)
    os.chown(path, NOBODY, NOBODY)
    save(path)
    status = path.stat()
    assert (status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode)) == (NOBODY, NOBODY, 0o640)


@pytest.fixture
def open_umask():
    usual = os.umask(0o002)
    yield
    os.umask(usual)


@needs_posix
def test_a_new_file_follows_the_umask(save, path, open_umask):
    save(path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o664


@needs_posix
def test_the_cache_is_private_under_any_umask(tmp_path, open_umask):
    script = "import fastbp as fb; fb.ops.hadamard([2.0], [1.0], 'relu')"
    run_python(script, NUMBA_CACHE_DIR=str(tmp_path))
    modes = {stat.filemode(path.stat().st_mode) for path in tmp_path.rglob("*")}
    assert modes == {"drwx------", "-rw-------"}
    assert "compiling" not in run_python(script, NUMBA_CACHE_DIR=str(tmp_path)).stderr


@pytest.mark.parametrize("part", ["folder", "folder/kernel"])
@pytest.mark.parametrize(
    "expose",
    [
        pytest.param(lambda path: path.chmod(0o770), id="to the group"),
        pytest.param(lambda path: path.chmod(0o707), id="to all"),
        pytest.param(lambda path: os.chown(path, NOBODY, -1), id="to another owner", marks=needs_root),
    ],
)
@needs_posix
def test_a_cache_that_others_could_have_written_is_not_loaded_but_made_anew(tmp_path, monkeypatch, part, expose):
    monkeypatch.setattr(cache, "directory", lambda: tmp_path / "folder")
    cache.save("kernel", b"old")
    assert cache.load("kernel") == b"old"
    expose(tmp_path / part)
    assert cache.load("kernel") is None
    cache.save("another", b"")
    assert cache.load("kernel") is None
    cache.save("kernel", b"new")
    assert cache.load("kernel") == b"new"


@needs_posix
def test_users_who_share_a_cache_get_a_folder_each(monkeypatch):
    own = cache.directory()
    monkeypatch.setattr(cache, "USER", cache.USER + 1)
    assert cache.directory.__wrapped__() != own
