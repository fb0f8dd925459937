"""The subcommands of `manage.py throttlekit`, in a module for each job."""
