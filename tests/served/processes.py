"""What a cluster's processes show of themselves."""

import ipaddress
from contextlib import suppress

import psutil


def tree(pid):
    parent = psutil.Process(pid)
    return [parent, *parent.children(recursive=True)]


def assert_on_loopback(pid):
    sockets = []
    for process in tree(pid):
        with suppress(psutil.NoSuchProcess):
            sockets += [each for each in process.net_connections() if each.status == "LISTEN"]
    addresses = {ipaddress.ip_address(each.laddr.ip.removeprefix("::ffff:")) for each in sockets}
    assert len(sockets) > 10
    assert all(address.is_loopback for address in addresses), addresses
