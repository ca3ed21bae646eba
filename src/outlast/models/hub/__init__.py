"""Finding the files of a pretrained model: in a folder, in a run's export, or on the Hugging Face Hub.

Begin with `origins.origin_of`, or with `files.model_folder` beneath it. `retries` waits out the hub's outages.
"""
