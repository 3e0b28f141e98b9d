"""Times Ringmend beside its peers, and beside the rate of a link."""
