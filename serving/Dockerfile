# From the repository's root, with the exports in ./extractor:
#   docker build -f serving/Dockerfile -t extractor-serving .
# For images or text, add: --build-arg BATCHING=batching-backbone.config
FROM tensorflow/serving:2.20.0-gpu

ARG EXPORTS=extractor
ARG BATCHING=batching.config
COPY --chown=65534:65534 serving/models.config /config/
COPY --chown=65534:65534 serving/${BATCHING} /config/batching.config
COPY --chown=65534:65534 ${EXPORTS} /models/extractor

ENV TF_FORCE_GPU_ALLOW_GROWTH=true
USER 65534:65534
EXPOSE 8500 8501
# The retries load a version that was caught in mid-copy.
ENTRYPOINT ["tensorflow_model_server", "--port=8500", "--rest_api_port=8501", \
            "--model_config_file=/config/models.config", \
            "--enable_batching=true", "--batching_parameters_file=/config/batching.config", \
            "--max_num_load_retries=60", "--load_retry_interval_micros=5000000"]
