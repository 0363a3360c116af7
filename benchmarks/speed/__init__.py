"""Every feature through each interface, beside its baseline."""
