"""The files and directories that nnU-Net defines."""
