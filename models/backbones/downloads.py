"""Published weights, pinned to one revision."""

from dataclasses import dataclass
from pathlib import Path

from models.errors import BadModel


@dataclass(frozen=True)
class Download:
    """The file model.safetensors of a repository on huggingface.co."""

    repository: str
    revision: str

    def fetch(self) -> Path:
        from huggingface_hub import hf_hub_download

        try:
            return Path(
                hf_hub_download(self.repository, "model.safetensors", revision=self.revision)
            )
        except Exception as error:  # The hub's client raises errors of several libraries.
            raise BadModel(
                f"the backbone could not be downloaded ({type(error).__name__}). With no network, "
                f"copy https://huggingface.co/{self.repository}/resolve/{self.revision}/"
                "model.safetensors to this machine and pass it as --trunk-weights"
            ) from None
