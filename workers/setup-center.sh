#!/bin/sh
# Prepares a Linux or macOS center: a Redis server with TLS, and its ports in the firewall.
set -eu
. "$(dirname "$0")/common.sh"

if [ "$(uname)" = Darwin ]; then
    has redis-server || has valkey-server || run brew install redis
    echo "When macOS asks whether redis-server or Python may accept connections, or find devices on the local network, allow it."
else
    # Not just any on PATH: the one that comes with the Python package has no TLS.
    [ -x /usr/bin/redis-server ] || [ -x /usr/bin/valkey-server ] || install redis-server valkey valkey
    open_ports 6390 6399
    open_ports 5353 5353 udp  # mDNS, by which the other computers find this one.
fi

echo "Now run: add-package invite (or, over SSH, add-package up with the hosts)"
