"""`vsysfs install` and `uninstall` for each container engine and Slurm, and `vsysfs cdi`.

To "wire" an engine is to edit its configuration so that it calls vsysfs for each job. supported.py says what
an engine's module must have.
"""
