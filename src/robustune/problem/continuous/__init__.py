"""Problems in continuous time (§17): the loop as a flow, its programs, and their accuracy."""
