"""Everything that differs between Linux, macOS and Windows, so that no other package has to care.

files          the state folders, and private and temporary files
firewall       the rules that keep other computers out, and advice on them
network        this computer's name and addresses, connections, and its SSH settings
resources      cores and memory
allocator      how a computing process keeps and frees its memory
gpu_memory     what happens when a GPU's memory runs out
processes      starting, finding and ending processes
job_object     tying processes to the life of this one, on Windows
error_relay    showing what a child prints, on Windows
this_process   its name, signals, output and the terminal
sleep          keeping the computer awake
redis_install  where a Redis server may be, and how to get one
"""

from add_package.system.allocator import (
    compute_environment,
    keep_freed_memory,
    release_freed_memory,
)
from add_package.system.files import (
    DELETES_OPEN_FILES,
    bytes_from_environment,
    center_folder,
    changed_at,
    describe_temporary_disk,
    home,
    is_private,
    release_pages,
    replace_file,
    reserve,
    temporary_folder,
    worker_home,
    worker_homes,
    working_folder,
    write_private,
)
from add_package.system.firewall import firewall_advice, firewall_blocks
from add_package.system.gpu_memory import spills_gpu_memory
from add_package.system.job_object import end_with_this_process
from add_package.system.network import (
    account_home,
    connect,
    connect_by_file,
    host_name,
    is_neighbour,
    is_this_computer,
    listen_to_network,
    local_network_advice,
    own_addresses,
    resolve,
    system_ssh_config,
)
from add_package.system.processes import (
    describe_exit,
    end_process,
    find_process,
    identify,
    is_running,
    kill_group,
    kill_tree,
    run_program,
    send_settings,
    start_daemon,
    start_module,
    start_tied,
)
from add_package.system.redis_install import (
    program_search_path,
    redis_install_command,
    redis_install_line,
    redis_programs,
)
from add_package.system.resources import (
    available_memory,
    may_have_gpu,
    usable_cores,
)
from add_package.system.sleep import allow_sleep, stay_awake
from add_package.system.this_process import (
    on_termination,
    program_name,
    raise_oom_score,
    restoring_terminal,
    write_errors_in_utf8,
)

__all__ = [
    "DELETES_OPEN_FILES",
    "account_home",
    "allow_sleep",
    "available_memory",
    "bytes_from_environment",
    "center_folder",
    "changed_at",
    "compute_environment",
    "connect",
    "connect_by_file",
    "describe_exit",
    "describe_temporary_disk",
    "end_process",
    "end_with_this_process",
    "find_process",
    "firewall_advice",
    "firewall_blocks",
    "home",
    "host_name",
    "identify",
    "is_neighbour",
    "is_private",
    "is_running",
    "is_this_computer",
    "keep_freed_memory",
    "kill_group",
    "kill_tree",
    "listen_to_network",
    "local_network_advice",
    "may_have_gpu",
    "on_termination",
    "own_addresses",
    "program_name",
    "program_search_path",
    "raise_oom_score",
    "redis_install_command",
    "redis_install_line",
    "redis_programs",
    "release_freed_memory",
    "release_pages",
    "replace_file",
    "reserve",
    "resolve",
    "restoring_terminal",
    "run_program",
    "send_settings",
    "spills_gpu_memory",
    "start_daemon",
    "start_module",
    "start_tied",
    "stay_awake",
    "system_ssh_config",
    "temporary_folder",
    "usable_cores",
    "worker_home",
    "worker_homes",
    "working_folder",
    "write_errors_in_utf8",
    "write_private",
]
