# `test_cluster.py` runs these in a process of their own. Name the folder to run them directly.
collect_ignore = ["cluster"]
