"""The master's side of tasks: any Python function, behind the standard Executor interface.

executor      `submit` and `shutdown`, with a set of options
mapping       `map`
parcels       a call to a job, and a job's result to a value
futures       the futures, and the thread that completes them
own_modules   the sources that lie beside the script
joblib_backend   for scikit-learn
"""
