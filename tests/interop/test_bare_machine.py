"""Installing on a Debian that has none of our packages. These need root and debootstrap, to make one."""

import shutil
import subprocess
import zipfile

import pytest
from conftest import ROOT, run

pytestmark = pytest.mark.large
CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"


@pytest.fixture(scope="module")
def as_a_user(tmp_path_factory):
    """Runs a script in a checkout on that machine, whose one addition is micromamba."""
    root = tmp_path_factory.mktemp("root")
    root.chmod(0o755)
    mirror = run("apt-get", "indextargets", "--format", "$(REPO_URI)", "Codename: bookworm").split()[0]
    run("debootstrap", "--variant=minbase", "bookworm", root, mirror)
    run("cp", "-L", "--parents", CERTIFICATES, "/etc/hosts", "/etc/resolv.conf", root)
    shutil.copy(shutil.which("micromamba"), root / "usr/local/bin")
    run("chroot", root, "useradd", "--create-home", "--uid", 1000, "user")
    run("git", "clone", ROOT, root / "home/user/tapeformer")
    run("chown", "-R", "1000:1000", root / "home/user")
    mounts = "mount -t proc proc $0/proc && mount --rbind /dev $0/dev && mount --rbind /sys $0/sys"
    variables = f"HOME=/home/user PATH=/usr/local/bin:/usr/bin SSL_CERT_FILE={CERTIFICATES} PIP_CERT={CERTIFICATES}"
    enter = f'{mounts} && chroot --userspec=1000:1000 $0 env -i {variables} bash -ec "cd ~/tapeformer; $1"'

    def run_script(script):
        command = ["unshare", "--mount", "sh", "-c", enter, root, script]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    run_script.checkout = root / "home/user/tapeformer"
    return run_script


def test_the_readmes_commands_work_with_no_root(as_a_user):
    assert len(as_a_user("./run demo").split()) > 20
    assert "100% tests passed" in as_a_user("./run test")


def test_the_wheel_works_with_the_oldest_libraries_that_its_name_promises(as_a_user):
    wheel = as_a_user("./run wheel").split()[-1]
    assert "abi3-manylinux" in wheel and "2_28" in wheel and (as_a_user.checkout / wheel).stat().st_size < 25e6
    names = zipfile.ZipFile(as_a_user.checkout / wheel).namelist()
    assert "tapeformer/_core.pyi" in names and any("licenses/onednn" in name for name in names)
    # The copy of Python is made to load glibc 2.28, and GCC 7's C++ library before any other.
    assert "works" in as_a_user(f"""
        tools=$PWD/build-wheel/toolchain; old=$tools/x86_64-conda-linux-gnu/sysroot/lib64
        micromamba create -qy -p ~/empty -c conda-forge python=3.10 pip
        ~/empty/bin/pip install -q {wheel}
        cp --remove-destination ~/empty/bin/python3.10 ~/empty/bin/old
        $tools/bin/patchelf --set-interpreter $old/ld-linux-x86-64.so.2 --force-rpath \\
            --set-rpath $old:$PWD/build-wheel/old/lib:$HOME/empty/lib ~/empty/bin/old
        ~/empty/bin/old -c 'import os; assert os.confstr("CS_GNU_LIBC_VERSION") == "glibc 2.28"'
        ~/empty/bin/old tests/platforms/try_package.py""")
