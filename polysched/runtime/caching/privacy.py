"""Files that only this user can change. Whoever can change the cache chooses the code that runs."""

import grp
import os
import pwd
import re
import stat
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent


class NotPrivate(Exception):
    """Another user could change a file, or put another in its place."""


def make_folder(path: Path) -> None:
    """Make it and its missing parents for this user alone, whatever the umask. One that exists stays as it is."""
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(0o700, exist_ok=True)


def require_private_folder(path: Path) -> None:
    """Raises `NotPrivate` if another user can write the folder, or rename it or one above it. `path` has no links."""
    require_private(path)
    for parent in path.parents:
        if parent in _PACKAGE.parents:  # Whoever can write there can replace polysched itself.
            break
        status = parent.lstat()
        if status.st_uid not in (0, os.geteuid()):
            raise NotPrivate(f"{parent} belongs to another user")
        if _others_may_write(parent, status) and not status.st_mode & stat.S_ISVTX:  # As /tmp, which guards its names.
            raise NotPrivate(f"other users can write {parent}")


def require_private(path: Path) -> None:
    """Raises `NotPrivate` unless it is this user's, and no other can write it."""
    status = path.lstat()
    if status.st_uid != os.geteuid():
        raise NotPrivate(f"{path} belongs to another user")
    if stat.S_ISLNK(status.st_mode):
        raise NotPrivate(f"{path} is a link")
    if _others_may_write(path, status):
        raise NotPrivate(f"other users can write {path}")


def _others_may_write(path: Path, status: os.stat_result) -> bool:
    if status.st_mode & stat.S_IWOTH:
        return True
    if not status.st_mode & stat.S_IWGRP:
        return False
    # With an access list, the group's bits stand for all whom it names.
    return not _is_own_group(status.st_gid) or "system.posix_acl_access" in _attributes(path)


def _is_own_group(number: int) -> bool:
    """Many systems give each user a group of their own, and then a umask that lets that group write every file."""
    try:
        user, group = pwd.getpwuid(os.geteuid()), grp.getgrgid(number)
    except KeyError:
        return False
    is_alone = number == user.pw_gid and group.gr_name == user.pw_name and set(group.gr_mem) <= {user.pw_name}
    umask = re.search(rb"^Umask:\s*(\d+)", Path("/proc/self/status").read_bytes(), re.MULTILINE)  # os.umask sets it.
    return is_alone and umask is not None and not int(umask[1], 8) & stat.S_IWGRP


def _attributes(path: Path) -> list[str]:
    try:
        return os.listxattr(path)
    except OSError:  # The file system has none.
        return []
