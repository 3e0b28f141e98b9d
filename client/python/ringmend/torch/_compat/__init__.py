"""Every private name of torch that Ringmend uses, each with its reason.

`state` is apart from the rest because it imports DTensor, which would slow down the start of every
program.
"""
