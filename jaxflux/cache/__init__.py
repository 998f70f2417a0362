"""What one process leaves for the next: compiled programs, compiled kernels, and facts read off traces.

store.py keeps bytes in files, and keys.py names a value together with all else that a result depends on.
JAX's own cache can't serve: it is one setting for the whole process, and it never mends a damaged entry.
"""
