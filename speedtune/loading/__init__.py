"""How a loader forms and fetches its batches: samplers, padding, buffers and the sample cache."""

from speedtune.loading import stored_names

stored_names.register()
