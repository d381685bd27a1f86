"""Semi-supervised cardiac segmentation: the code behind the sshnn bundles."""

__version__ = "0.3.0"
