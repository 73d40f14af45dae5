"""A disk of a chosen speed, for tests whose plans must not depend on the machine's."""

from unittest.mock import patch

from recomp_plugin.offload.links import FolderLink


def disk_of(speed):
    """Copies are real, but plans go by ``speed`` bytes a second, whatever the copies took."""
    facts = FolderLink.facts
    return patch.object(
        FolderLink, "facts", lambda link: facts(link)._replace(bytes_per_second=speed)
    )
