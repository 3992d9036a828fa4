"""The parts of the engines that sample."""
