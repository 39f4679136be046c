FROM debian:13-slim
# The libraries come first, so that a change to quotad alone reuses their layer.
COPY .python-version /tmp/source/
COPY deploy/image /tmp/source/deploy/image
COPY locks/build.txt locks/conda.json locks/quotad.txt locks/rattler.txt /tmp/source/locks/
COPY scripts/conda_env.py scripts/install-conda scripts/make-venv /tmp/source/scripts/
RUN /tmp/source/deploy/image/install system
COPY . /tmp/source
RUN /tmp/source/deploy/image/install quotad
ENTRYPOINT ["quotad"]
