"""An SFTP server on loopback, built on paramiko's, that serves one folder as its root.

Run as a program, so that a forking test holds none of its sockets: `python sftp.py FOLDER KEY_FILE PORT`.
"""

import contextlib
import functools
import logging
import os
import socket
import sys

import paramiko

USER, PASSWORD = "tester", "sftp-secret"


class _Login(paramiko.ServerInterface):
    def check_auth_password(self, username, password):
        return paramiko.AUTH_SUCCESSFUL if (username, password) == (USER, PASSWORD) else paramiko.AUTH_FAILED

    def check_channel_request(self, kind, chanid):
        return paramiko.OPEN_SUCCEEDED


def _with_status(method):
    @functools.wraps(method)
    def call(*arguments):
        try:
            result = method(*arguments)
        except OSError as error:
            return paramiko.SFTPServer.convert_errno(error.errno)
        return paramiko.SFTP_OK if result is None else result

    return call


class _Handle(paramiko.SFTPHandle):
    def stat(self):
        return paramiko.SFTPAttributes.from_stat(os.fstat(self.readfile.fileno()))


class _Folder(paramiko.SFTPServerInterface):
    def __init__(self, server, root):
        self._root = root

    def _real(self, path):
        return self._root + self.canonicalize(path)

    @_with_status
    def list_folder(self, path):
        found = os.scandir(self._real(path))
        return [paramiko.SFTPAttributes.from_stat(e.stat(follow_symlinks=False), e.name) for e in found]

    @_with_status
    def stat(self, path):
        return paramiko.SFTPAttributes.from_stat(os.stat(self._real(path)))

    @_with_status
    def lstat(self, path):
        return paramiko.SFTPAttributes.from_stat(os.lstat(self._real(path)))

    @_with_status
    def open(self, path, flags, attr):
        handle = _Handle(flags)
        mode = "r+b" if flags & (os.O_WRONLY | os.O_RDWR) else "rb"
        handle.readfile = handle.writefile = os.fdopen(os.open(self._real(path), flags, 0o666), mode, 0)
        return handle

    @_with_status
    def remove(self, path):
        os.unlink(self._real(path))

    @_with_status
    def rename(self, old, new):
        """As in the protocol, it never replaces a file."""
        os.link(self._real(old), self._real(new))
        os.unlink(self._real(old))

    @_with_status
    def posix_rename(self, old, new):
        os.rename(self._real(old), self._real(new))

    @_with_status
    def mkdir(self, path, attr):
        os.mkdir(self._real(path))

    @_with_status
    def rmdir(self, path):
        os.rmdir(self._real(path))

    @_with_status
    def chattr(self, path, attr):
        paramiko.SFTPServer.set_file_attr(self._real(path), attr)


def _serve(root, key_file, port):
    logging.disable()
    key = paramiko.ECDSAKey.from_private_key_file(key_file)
    with socket.create_server(("127.0.0.1", int(port)), backlog=64) as listener:
        while True:
            connection = listener.accept()[0]
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            transport = paramiko.Transport(connection)
            transport.add_server_key(key)
            transport.set_subsystem_handler("sftp", paramiko.SFTPServer, _Folder, root)
            with contextlib.suppress(paramiko.SSHException, EOFError, OSError):
                transport.start_server(server=_Login())


if __name__ == "__main__":
    _serve(*sys.argv[1:])
