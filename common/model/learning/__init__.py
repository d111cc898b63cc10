"""What a Keras model learns by, in `keras.ops`. Import these modules once Keras is loaded."""
