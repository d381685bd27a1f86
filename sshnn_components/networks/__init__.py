"""The networks: SSHNN, as a supernet or derived from a genotype, and a plain U-Net."""

from sshnn_components.networks.genotype import Genotype, digest_genotype, read_genotype, sample_genotype
from sshnn_components.networks.sshnn import SSHNN
from sshnn_components.networks.unet import UNet

__all__ = ["SSHNN", "Genotype", "UNet", "digest_genotype", "read_genotype", "sample_genotype"]
