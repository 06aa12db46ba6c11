if(NOT GPUPATH_TESTS)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_native NB_SUPPRESS_WARNINGS module.cpp)
  target_link_libraries(_native PRIVATE comm)
  install(TARGETS _native LIBRARY DESTINATION gpupath/comm)
  # NVRTC compiles it for the user's GPU.
  install(FILES reduce.h DESTINATION gpupath/comm/source)
endif()
