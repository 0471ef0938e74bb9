"""Check each host, from SSH to one real convolution, and say how to fix what fails."""

import argparse
import json

from add_package.cli.host_options import add_host_options, read_wishes

add_arguments = add_host_options


def run(options: argparse.Namespace) -> int:
    from add_package.cli.terminal import Terminal
    from add_package.cluster.commands.doctor import check_up

    with Terminal() as terminal:
        findings = check_up(read_wishes(options), terminal)
    if options.json:
        print(json.dumps({"version": 1, "checks": [finding._asdict() for finding in findings]}))
    else:
        for host in sorted({finding.host for finding in findings}):
            print(host)
            for _, check, verdict, text in (
                finding for finding in findings if finding.host == host
            ):
                print(f"  {verdict:<9}{check:<13}" + text.replace("\n", "\n" + " " * 24))
    return int(any(finding.verdict == "failed" for finding in findings))
