"""On PYTHONPATH, this shows Keras a GPU, so that it turns XLA on. Everything still runs on the CPU."""

import wrapt


@wrapt.when_imported("tensorflow")
def show_a_gpu(tf):
    real, card = tf.config.list_physical_devices, tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")

    def with_the_card(kind=None):
        return [*real(kind), *([card] if kind in (None, "GPU") else [])]

    tf.config.list_physical_devices = tf.config.get_visible_devices = with_the_card
