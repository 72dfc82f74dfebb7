"""The folder that `nnUNet_extTrainer` names. nnU-Net imports each module here by its bare name."""
