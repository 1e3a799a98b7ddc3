"""What a spec runs in a guest: its files, commands, hooks and probe.

No error here repeats what a guest printed, since that may be secret and errors go into the status.
"""
