"""The rules, one file each, and the driver that applies them. base/rules.py lists them."""
