"""Check each host, from SSH to one real convolution, and say how to fix what fails."""

import argparse

from add_package.cli.host_options import add_host_options, read_up_options
from add_package.cli.output import as_json

add_arguments = add_host_options


def run(options: argparse.Namespace) -> int:
    from add_package.cli.terminal import Terminal
    from add_package.cluster.commands.doctor import run_checks

    with Terminal() as terminal:
        findings = run_checks(read_up_options(options), terminal)
    if options.json:
        print(as_json(checks=[finding._asdict() for finding in findings]))
    else:
        for host in sorted({finding.host for finding in findings}):
            print(host)
            for _, check, verdict, text in (f for f in findings if f.host == host):
                print(f"  {verdict:<9}{check:<13}" + text.replace("\n", "\n" + " " * 24))
    return int(any(finding.verdict == "failed" for finding in findings))
