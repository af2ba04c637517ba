FROM python:3.12-slim

# bubblewrap is the sandbox of `code`. `eval` and `rescore` start a redis-server of their own.
RUN apt-get update \
    && apt-get install -y --no-install-recommends bubblewrap redis-server \
    && rm -rf /var/lib/apt/lists/*

# torch has a layer of its own, since it is large and seldom changes. This build also runs without a GPU.
# vLLM runs in an image of its own. To add the vllm extra here, drop both constraints: vLLM pins its own torch.
COPY constraints.txt /source/
RUN pip install --no-cache-dir --constraint /source/constraints.txt torch
COPY . /source
RUN pip install --no-cache-dir --constraint /source/constraints.txt '/source[s3]' \
    && useradd --uid 1000 --create-home rewardstream \
    && rewardstream init /project \
    && install -d -o rewardstream -g rewardstream /runs /weights /copies /cache

USER 1000:1000
ENV HF_HOME=/cache PYTHONUNBUFFERED=1
WORKDIR /project
CMD ["rewardstream", "--help"]
