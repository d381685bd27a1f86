"""Upgrades what earlier releases stored. No other module knows an earlier format."""
