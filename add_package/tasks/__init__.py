"""Runs any Python function on a worker, behind the standard `Executor` interface.

On the master:

executor         `submit`, `map` and `shutdown`, with one set of options
lazy_map         the iterator that `map` returns, which reads its input only some way ahead
futures          the futures, and the thread that completes them
sweep            counts the calls of a map, or of one function, for the bar and the dashboard
task_codec       turns a call into a job, and the job's result into a value or an exception
own_modules      bundles the sources of the user's modules, which no worker has installed

Between the two:

messages         the job and its result

On the worker:

task_handler     unpickles a task, calls it, and pickles what it returns or raises
importer         imports the user's modules from their bundle
process_state    sets up the process's global state for a master, and restores it
child_processes  passes the script's definitions on to the processes that a task starts
context          `ap.device()`, and the check that a task does not use the cluster
"""
