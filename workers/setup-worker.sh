#!/bin/sh
# Lets the center start workers on this Linux or macOS computer: SSH server, firewall and key.
# Run it as the user whose account the workers will use.
set -eu
here=$(dirname "$0")
. "$here/common.sh"

if [ ! -f "$here/center.pub" ]; then
    echo "There is no center.pub here. On the center, run: add-package up --write-scripts FOLDER" >&2
    exit 1
fi

if [ "$(uname)" = Darwin ]; then
    as_root systemsetup -setremotelogin on ||
        echo "Switch on Remote Login in System Settings, under General and Sharing."
else
    [ -x /usr/sbin/sshd ] || has sshd || install "openssh-server python3-venv" openssh-server openssh
    if [ -d /run/systemd/system ]; then
        if has apt-get; then service=ssh; else service=sshd; fi
        as_root systemctl enable --now "$service"
    else
        echo "There is no systemd here: start sshd in this system's own way."
    fi
    open_ports 22 22
fi

authorise() {
    umask 077
    mkdir -p "$HOME/.ssh"
    key=$(tr -d '\r' <"$1")
    grep -qsF "$key" "$HOME/.ssh/authorized_keys" || printf '\n%s\n' "$key" >>"$HOME/.ssh/authorized_keys"
}
run authorise "$here/center.pub"

echo "On the center, run: add-package up --install $(id -un)@$(uname -n)"
