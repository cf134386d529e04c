"""Local writes that survive a kill or a power cut whole, or not at all."""

from __future__ import annotations

import errno
import io
import os
import stat
from contextlib import suppress

from tfio.fs.backends.upload import Upload, os_error

_UNNAMED = getattr(os, "O_TMPFILE", 0) if os.path.isdir("/proc/self/fd") else 0
_DESCRIPTORS = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/self/fd/")


def sync_folder(path: str) -> None:
    """Makes a folder's names durable, where its file system and permissions allow."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EACCES, errno.EBADF):
            raise


def make_folders(path: str) -> None:
    if not os.path.isdir(path):
        above = os.path.dirname(path)
        if not os.path.lexists(above):
            make_folders(above)
        os.makedirs(path, exist_ok=True)
        sync_folder(above)


def _stat(path: str, *, follow: bool) -> os.stat_result | None:
    try:
        return os.stat(path, follow_symlinks=follow)
    except FileNotFoundError:
        return None


class LocalUpload(Upload):
    """Writes in the target's folder, to a file with no name where the system allows: a kill leaves nothing.

    Like the built-in `open`, it writes through links, keeps a file's permissions and respects them.
    """

    file: io.FileIO
    unsynced_folders: set[str] | None = None
    """If set, `commit` adds its folder here, to be synced once for many files."""

    def __init__(self, url: str, exclusive: bool) -> None:
        super().__init__(url, exclusive)
        old = _stat(url, follow=False)
        if exclusive and old is not None:
            raise os_error(errno.EEXIST, url)
        linked = old is not None and stat.S_ISLNK(old.st_mode)
        old = _stat(url, follow=True) if linked else old
        # A device, a pipe or an open descriptor cannot be replaced.
        self._in_place = old is not None and (not stat.S_ISREG(old.st_mode) or url.startswith(_DESCRIPTORS))
        self._target = os.path.realpath(url) if linked else url
        self._folder = os.path.dirname(self._target)
        self._unfinished = os.path.join(self._folder, self.unfinished_name)
        self._named = False
        if self._in_place:
            self.file = io.FileIO(url, "w")
            return
        if old is not None and not os.access(url, os.W_OK):
            raise os_error(errno.EACCES, url)
        try:
            self.file = io.FileIO(self._create(0o600 if old else 0o666), "r+")
        except OSError as error:
            raise os_error(error.errno or errno.EIO, url) from None
        if old is not None:
            with suppress(OSError):
                os.fchown(self.file.fileno(), old.st_uid if os.geteuid() == 0 else -1, old.st_gid)
            with suppress(OSError):
                os.fchmod(self.file.fileno(), old.st_mode & 0o777)

    def _create(self, permissions: int) -> int:
        for last_try in (False, True):
            if _UNNAMED:
                with suppress(OSError):
                    return os.open(self._folder, os.O_RDWR | _UNNAMED, permissions)
            if not last_try:
                make_folders(self._folder)
        self._named = True
        return os.open(self._unfinished, os.O_RDWR | os.O_CREAT | os.O_EXCL, permissions)

    def send(self, index: int, data: memoryview) -> None:
        while data:
            data = data[self.file.write(data) :]

    def commit(self) -> None:
        if not self._in_place:
            os.fsync(self.file.fileno())
            try:
                self._publish_named() if self._named else self._publish_unnamed()
            except OSError as error:
                raise os_error(error.errno or errno.EIO, self.url) from None
            if self.unsynced_folders is None:
                sync_folder(self._folder)
            else:
                self.unsynced_folders.add(self._folder)
        self.file.close()

    def _publish_unnamed(self) -> None:
        def link(name: str) -> None:
            # The folder descriptor is unused, but only with one does Python ask to follow the link.
            os.link(f"/proc/self/fd/{self.file.fileno()}", name, src_dir_fd=self.file.fileno())

        try:
            link(self._target)
        except FileExistsError:
            if self.exclusive:
                raise
            self._named = True
            link(self._unfinished)
            os.rename(self._unfinished, self._target)

    def _publish_named(self) -> None:
        if self.exclusive:
            try:
                os.link(self._unfinished, self._target)
                return os.unlink(self._unfinished)
            except OSError as error:
                if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
                    raise
            # Without hard links, all that can be done is to claim the name first.
            os.close(os.open(self._target, os.O_WRONLY | os.O_CREAT | os.O_EXCL))
        os.rename(self._unfinished, self._target)

    def abort(self) -> None:
        if self._named:
            with suppress(FileNotFoundError):
                os.unlink(self._unfinished)
        self.file.close()
