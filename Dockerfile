# cite_megatron on NVIDIA's PyTorch image, which brings CUDA and Transformer Engine.
# This file has not been built or run. docs/clusters.md shows how to use it.
ARG IMAGE=nvcr.io/nvidia/pytorch:26.07-py3
FROM ${IMAGE}

COPY . /opt/cite_megatron
# The image's own constraints pin packages that the data stages need newer. Only torch is held, since
# Transformer Engine was compiled against it.
RUN python -c "import importlib.metadata as m; print('torch==' + m.version('torch'))" > /tmp/torch.txt \
    && PIP_CONSTRAINT= pip install --no-cache-dir --constraint /tmp/torch.txt "/opt/cite_megatron[cluster]"

WORKDIR /workspace
CMD ["cite-megatron", "doctor"]
