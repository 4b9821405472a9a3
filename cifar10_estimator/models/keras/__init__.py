"""Any Keras 3 model as a Model. Only a run that has one imports this, as Keras takes seconds to load."""
