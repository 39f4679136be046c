FROM debian:12-slim
COPY deploy/image/install /tmp/install
RUN /tmp/install system
COPY . /tmp/source
RUN /tmp/install quotad /tmp/source
ENTRYPOINT ["quotad"]
