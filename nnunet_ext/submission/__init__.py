"""Packaging for the BraTS challenges."""

from nnunet_ext.submission.archive import Archive, submit_zip
from nnunet_ext.submission.container import submit_container
from nnunet_ext.submission.inspection import ArchiveCheck, submit_check

__all__ = ["Archive", "ArchiveCheck", "submit_check", "submit_container", "submit_zip"]
