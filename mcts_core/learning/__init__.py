"""From trees and given data to training examples, and from those to losses."""
