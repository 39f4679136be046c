FROM debian:13-slim
# The libraries come first, so that a change to quotad alone reuses their layer.
COPY .python-version /tmp/source/
COPY deploy/image /tmp/source/deploy/image
COPY locks /tmp/source/locks
COPY scripts /tmp/source/scripts
RUN /tmp/source/deploy/image/install system
COPY . /tmp/source
RUN /tmp/source/deploy/image/install quotad
ENTRYPOINT ["quotad"]
