# From the repository's root:
#   docker build -f clusters/images/Dockerfile --target gpu -t REGISTRY/orchestrator-gpu .
#   docker build -f clusters/images/Dockerfile --target tpu -t REGISTRY/orchestrator-tpu .
# Ray needs the same Ray and Python on every node, so both targets start from one release.
ARG RAY=2.61.0

# The CUDA of the pinned torch, against which DeepSpeed builds its ops. Ray's -gpu tag is CUDA 12.1.
FROM rayproject/ray:${RAY}-py311-cu130 AS gpu
COPY --chown=ray . /opt/orchestrator
RUN pip install --no-cache-dir --constraint /opt/orchestrator/constraints.txt \
    "/opt/orchestrator[deepspeed,hf,lightning,s3,gcs]"
RUN nvcc --version | grep "release $(python -c 'import torch; print(torch.version.cuda)'),"

FROM rayproject/ray:${RAY}-py311 AS tpu
COPY --chown=ray . /opt/orchestrator
RUN pip install --no-cache-dir "/opt/orchestrator[tpu,hf,s3,gcs]"
