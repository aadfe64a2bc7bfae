"""Every file that fcs reads or writes, for Python and the command line alike."""
