"""The functions of NumPy that need loops, in the Python that the front end accepts.

They are traced and scheduled like a user's helpers, as if all of their lines were the line that calls them. They also
run in plain NumPy. Their handlers, in `frontend.numpy`, check the arguments and choose the dtypes.
"""
